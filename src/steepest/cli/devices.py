"""Choosing a device, and timing work on it."""

import time

import torch

from steepest.cli.errors import InputError


def usable(name: str) -> torch.device:
    """The device called `name`, once it has been seen to compute."""
    try:
        device = torch.device(name)
        torch.ones(1, device=device).item()
    except Exception as error:  # each kind of device reports its absence with another class
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise InputError(f"cannot use the device {name!r}: {cause}") from None
    return device


def describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu (threads: {torch.get_num_threads()})"
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def clock(device: torch.device) -> float:
    """The time in seconds, once `device` has done all that it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
