from types import SimpleNamespace

import pytest
import torch

from parelm.core.devices import memory_bytes

GB = 10**9


@pytest.mark.parametrize(("available", "wanted"), [(20, 9), (3, 4)])
def test_a_mac_has_what_metal_recommends_and_the_free_ram_allows_and_no_swap(available, wanted, monkeypatch):
    """PyTorch uses 2 GB and has cached a third, of the 11 that Metal recommends."""
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 11 * GB)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 2 * GB)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 3 * GB)
    monkeypatch.setattr(
        "psutil.virtual_memory", lambda: SimpleNamespace(total=32 * GB, available=available * GB)
    )
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(total=64 * GB, free=64 * GB))
    assert memory_bytes(torch.device("mps")) == wanted * GB
