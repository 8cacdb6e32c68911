# A schedule in Distiller's format, with the parameter names of the original MicroNet.
version: 1
pruners:
  layers:
    class: AutomatedGradualPruner
    initial_sparsity: 0.05
    final_sparsity: 0.75
    weights: [layers.0.qkv.weight, module.layers.1.fc.3.weight]
  vocabulary:
    class: SparsityLevelParameterPruner
    levels: {embed.layers.1.weight: 0.25, loss.layers.2.bias: 0.5}
quantizers:
  nine_bits:
    class: QuantAwareTrainRangeLinearQuantizer
    bits_weights: 9
    bits_activations: 9
    bits_bias: 9
    per_channel_wts: true
    overrides:
      layers\.1\.out: {bits_weights: null}
policies:
  - {pruner: {instance_name: layers}, starting_epoch: 1, ending_epoch: 6, frequency: 2}
  - {pruner: {instance_name: vocabulary}, epochs: [2]}
  - {quantizer: {instance_name: nine_bits}, starting_epoch: 3, ending_epoch: 9}
