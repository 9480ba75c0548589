"""The log-prob probe: what it waits for, what it catches, and what it lets pass."""

import torch

from grpo_trainer.bridge.proofs import Probe
from grpo_trainer.bridge.servers import Servers
from tests.support.learning import config_of
from tests.support.models import load


def servers_of(server):
    servers = Servers(config_of(vllm_port=server.port), False)
    servers.lone_link().wait_for(server.model)
    return servers


def test_a_model_that_is_offloaded_before_its_first_check_is_scored_ahead(embedded_server):
    model = load(embedded_server.model)
    probe = Probe(model)
    probe.score_ahead()
    for parameter in model.parameters():
        parameter.data = torch.empty(0)
    assert probe.check(servers_of(embedded_server)) < 1e-4
