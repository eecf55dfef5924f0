from tests.support.processes import preload

preload("tests.lanes.deepspeed.trainers")
