"""An engine that is one small module in this process, behind the parts that all engines share."""

import torch
from torch import nn

from changeover.engines.base.adapter import EngineAdapter
from changeover.engines.base.messages import decode_answers, decode_command, encode
from changeover.engines.base.rank import Rank
from changeover.engines.base.static import StaticState


class Toy(EngineAdapter):
    """An adapter and its Channel. Sleep ruins every tensor."""

    name = "the toy"

    def __init__(self):
        self.module = nn.ModuleDict(
            {"text": nn.Linear(4, 3, bias=False), "tower": nn.Linear(2, 2, bias=False)}
        )
        self.module.register_buffer("rotary", torch.arange(5.0), persistent=False)
        self.module.scales = [torch.full((2,), 7.0)]
        self.tower = self.module.tower.weight.detach().clone()
        self.static = StaticState(self.module)
        self.own = Rank(self)

    def load_weights(self, weights):
        for name, tensor in weights:
            self.module.get_parameter(name).data.copy_(tensor)

    def release(self, tags, *, keep_weights):
        if "weights" in tags and not keep_weights:
            for tensor in (*self.module.parameters(), self.module.rotary, self.module.scales[0]):
                tensor.data.fill_(float("nan"))

    def resume(self, tags):
        pass

    def call(self, command, seconds):
        return decode_answers(encode([self.own.answer(decode_command(encode(command)))]))

    def close(self):
        pass
