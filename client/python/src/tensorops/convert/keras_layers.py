"""Our classes in a Keras head. Importing tensorops registers them, so that a saved head loads."""

from typing import Any

import keras

from .._head_digest import check_head_digest


@keras.saving.register_keras_serializable("tensorops")
class Head(keras.Model):  # type: ignore[misc]
    """A functional model that refuses features which a server made for another head."""

    head_digest = ""

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(self._checked(inputs), *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().predict(self._checked(x), *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        return super().predict_on_batch(self._checked(x))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "head_digest": self.head_digest}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        digest = config.pop("head_digest")
        head = super().from_config(config, custom_objects)
        head.head_digest = digest
        return head

    def _checked(self, features: Any) -> Any:
        check_head_digest(features, self.head_digest)
        # Keras warns of a dict whose type is not that of the model's inputs.
        return dict(features) if isinstance(features, dict) else features


@keras.saving.register_keras_serializable("tensorops")
class MaskZero(keras.layers.Layer):  # type: ignore[misc]
    """Given [rows, ids], gives the rows with the mask of an Embedding that has `mask_zero`."""

    def call(self, inputs: Any) -> Any:
        # A mask is attached to the tensor itself, so the caller's must not be the one.
        return keras.ops.copy(inputs[0])

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        return keras.ops.not_equal(inputs[1], 0)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0]
