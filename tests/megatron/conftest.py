import os

os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")

import megatron_on_cpu

megatron_on_cpu.install()
