"""The importer of TensorFlow SavedModels, which go through tf2onnx and the ONNX importer."""
