"""What a record means: specs, raw arrays, TensorProto, images, inference, TFDS, encoding."""
