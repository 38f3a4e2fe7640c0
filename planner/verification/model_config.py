"""The writer's former place."""

from ...models.catalogue.huggingface.writer import transformers_config

__all__ = ["transformers_config"]
