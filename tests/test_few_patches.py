"""The warning for a `max_patches` at which a released SigLIP's features collapse."""

from dataclasses import replace

import pytest

from helpers import SAMPLE
from moonvit3d import Sampling, plan, sampling
from moonvit3d.architectures import K25, SIGLIP_BASE
from moonvit3d.benchmark.workload import Workload


@pytest.fixture(autouse=True)
def not_yet_warned():
    sampling._warn_once_of_few_patches.cache_clear()


def test_it_comes_once():
    with pytest.warns(UserWarning, match="under half of the 196 patches") as caught:
        for patches in (97, 49):
            plan(SAMPLE, SIGLIP_BASE, Sampling(max_patches=patches))
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_it_spares_budgets_trained_towers_and_the_benchmark():
    few = Sampling(max_patches=16)
    trained = [sampling.record_training(SIGLIP_BASE, few, saw_groups=False), replace(SIGLIP_BASE, vector_head_size=8)]
    for config in (K25, sampling.record_training(SIGLIP_BASE, Sampling(), saw_groups=True), *trained):
        plan(SAMPLE, config, few)
    assert plan(SAMPLE, SIGLIP_BASE, Sampling(max_patches=98, max_tokens=60)).max_patches < 98
    Workload(model="siglip-base", width=64, height=64).plan(1)
