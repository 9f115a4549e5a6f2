"""Publishes a Megatron-Core GPT model under Hugging Face's names, and gathers nothing.

publisher = weightwire.megatron.Publisher(model_chunks, address, config=hugging_face_folder)
publisher.publish(step)  # after each optimizer step
"""

from weightwire.megatron._publisher import Publisher

__all__ = ["Publisher"]
