"""`meshplan models`."""

from .common import MISSING, JsonOption, number, print_json, print_table


def command(as_json: JsonOption = False) -> None:
    """List the built-in models. A job also takes a Hugging Face config.json, its folder, or a Hub id."""
    from ...models.architecture.summary import model_summary
    from ...models.catalogue import builtin_models

    models = builtin_models()
    summaries = [model_summary(model) for model in models]
    if as_json:
        print_json([summary.model_dump() for summary in summaries])
        return
    rows = (
        [
            model.name,
            model.family,
            number(summary.total_params / 1e9),
            number(summary.active_params / 1e9),
            str(model.num_layers),
            f"{model.experts.top_k}/{model.experts.count}" if model.experts else MISSING,
        ]
        for model, summary in zip(models, summaries, strict=True)
    )
    print_table(["name", "family", "params\nB", "active\nB", "layers", "experts"], rows, left=(0, 1))
