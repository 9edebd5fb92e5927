"""What vLLM, SGLang, TensorRT-LLM and transformers load, and how to start each."""
