"""The built-in models and GPUs."""

from typing import Annotated, Any

from fastapi import APIRouter, Query

from ....models.architecture.summary import DEFAULT_SEQ_LEN, ModelSummary, model_summary
from ....models.base.errors import InputError
from ....models.base.limits import MAX_SEQ_LEN
from ....models.catalogue import builtin_gpus, builtin_models, load_model
from ....models.hardware.gpu import Gpu
from ....storage.errors import NotFoundError
from ..errors import documented

router = APIRouter(tags=["catalogues"])

SeqLen = Annotated[int, Query(ge=1, le=MAX_SEQ_LEN, description="The context for the FLOPs.")]


@router.get("/models")
def get_models(seq_len: SeqLen = DEFAULT_SEQ_LEN) -> list[ModelSummary]:
    return [model_summary(model, seq_len) for model in builtin_models()]


@router.get("/models/{name}", responses=documented(404))
def get_model(name: str, seq_len: SeqLen = DEFAULT_SEQ_LEN) -> ModelSummary:
    try:
        model = load_model(name, allow_files=False)
    except InputError as error:
        raise NotFoundError(str(error)) from error
    return model_summary(model, seq_len)


@router.post("/model", responses=documented(413))
def describe_model(config: dict[str, Any], seq_len: SeqLen = DEFAULT_SEQ_LEN) -> ModelSummary:
    """The same for a Hugging Face config.json, sent as the body."""
    return model_summary(load_model(config, allow_files=False), seq_len)


@router.get("/gpus")
def get_gpus() -> list[Gpu]:
    return list(builtin_gpus())
