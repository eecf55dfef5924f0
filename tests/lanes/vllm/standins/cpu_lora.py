"""With tensor parallelism, vLLM 0.24 gathers every rank's equal product with a fused layer's A, and so has
more columns than B has ranks. Its plain-torch expansion can't take that, so it is given the first rank's."""


def install(module):
    stock = module.bgmv_expand_slice

    def bgmv_expand_slice(inputs, weights, *rest, **options):
        return stock(inputs[:, : weights.shape[-1]], weights, *rest, **options)

    module.bgmv_expand_slice = bgmv_expand_slice
