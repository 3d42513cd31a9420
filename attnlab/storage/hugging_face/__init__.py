"""GPT-2, Llama, Mistral and Qwen2 in the format of Hugging Face transformers."""
