"""Runs a function on real ranks over Gloo. They are forked, since imports are slow."""

import datetime
import os
import tempfile

import torch
import torch.distributed as dist


def on_ranks(count, work, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _run_rank, (count, folder, work, arguments), count, start_method="fork"
        )


def _run_rank(rank, count, folder, work, arguments):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    os.environ.update({name: str(value) for name, value in ranks.items()}, GLOO_SOCKET_IFNAME="lo")
    patience = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{folder}/meeting", patience, count, rank)
    work(*arguments)
    dist.barrier()
    dist.destroy_process_group()


def of_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def leader(publisher):
    return of_all_ranks(publisher.address)[0]
