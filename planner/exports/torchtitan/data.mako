class MockData:
    """Random tokens, in documents of the length that the plan assumes."""

    def build(self, *, context, dataset_iteration_policy):
        def document(index):
            random = np.random.default_rng([dataset_iteration_policy.dp_rank, index])
            tokens = random.integers(VOCAB_SIZE, size=${train.mean_document_len or "SEQ_LEN"} + 1)
            return TextSequence(input_ids=tokens[:-1], labels=tokens[1:])

        return grain.MapDataset.range(2**31).map(document)


class NoTokenizer(BaseTokenizer):
    """The trainer builds a tokenizer even for data that is tokens already."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, tokenizer_path):
        super().__init__()

    def encode(self, *args, **kwargs):
        raise ValueError("Mock data has no text. Set DATA_PATH and TOKENIZER.")

    decode = encode

    def get_vocab_size(self):
        return VOCAB_SIZE


def data_configs():
    if not DATA_PATH:
        logger.warning("Training on mock data: DATA_PATH is not set.")
        return NoTokenizer.Config(), MockData()
    if not TOKENIZER:
        raise ValueError("DATA_PATH is set, so TOKENIZER must name a folder with a Hugging Face tokenizer.")
    dataset = DATASETS.get(DATA_PATH) or SingleDatasetConfig(
        source=IndexedJsonlSource.Config(patterns=(DATA_PATH,)),
        processor=TextProcessor.Config(),
        post_filters=(lambda sample: sample is not None,),
    )
    return HuggingFaceTokenizer.Config(), dataset
