"""What runs in the processes of slime's own Ray actors."""

import os

from tests.lanes.slime import standins


def prepare():
    """Ray calls this in each worker, before it imports an actor's class."""
    if not os.environ.get("TRAINS"):
        standins.let_slime_be_imported()
        return
    saver = standins.let_slime_train()
    from slime.backends.megatron_utils import actor

    def build(args, role):
        model = Model(args)
        saver.parameters = [parameter for chunk in model for parameter in chunk.parameters()]
        return model, None, None, -1

    actor.initialize_model_and_optimizer = build
    actor.load_checkpoint = lambda model, *rest, **options: (model.load(model.args.load), 0)


class Model(list):
    """slime's own needs TransformerEngine. This one is Megatron's, under that library's names, and is loaded
    by Megatron-Bridge, which shares no code with slime's conversion."""

    def __init__(self, args):
        import copy

        from torch import nn

        from tests.lanes.megatron.standins.fused_names import rename
        from tests.lanes.megatron.trainers import Trainer

        def on_the_same_parameters(module):
            twin = copy.copy(module)
            twin._modules = {
                n: on_the_same_parameters(m) for n, m in module._modules.items() if m is not None
            }
            return twin

        def wrapped(module):  # as by Float16Module, and then by DistributedDataParallel
            outer = nn.Module()
            outer.module, outer.config = module, module.config
            return outer

        self.args, self._trainer = args, Trainer(args.hf_checkpoint, **args.layout)
        self._trainer.poison_padding()
        rename(chunks := list(map(on_the_same_parameters, self._trainer.chunks)))
        super().__init__(wrapped(wrapped(chunk)) for chunk in chunks)

    def load(self, folder):
        self._trainer.load(folder)
        self._trainer.poison_padding()


def train(actor, folder):
    """The steps of slime's `train` that concern weights, around an update that gives those in `folder`."""
    if actor.args.offload_train:
        actor.wake_up()
    actor._switch_model("actor")
    actor.model.load(folder)
    actor.weights_backuper.backup("actor")
    metrics = actor.weight_updater.pop_metrics()
    if actor.args.offload_train:
        actor.sleep()
    return metrics


def worlds_so_far(actor):
    from slime.utils.reloadable_process_group import default_process_group_states

    return default_process_group_states[os.getpid()].generation


class Engines:
    """As much of slime's RolloutManager as an actor calls for an update."""

    def __init__(self, engines):
        self._engines, self._new = engines, len(engines)

    def replace(self, engines):
        self.__init__(engines)

    def get_updatable_engines_and_lock(self):
        count = len(self._engines)
        return self._engines, None, self._new, [2] * count, list(range(0, 2 * count, 2)), [{}] * count

    def clear_updatable_num_new_engines(self):
        self._new = 0

    def set_train_parallel_config(self, config):
        pass
