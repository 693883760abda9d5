name: format-3
entrypoint: python3 -m detvis.launch model_def:CycleGANTrial
data: {source: ../format_1/images, img_height: 32, img_width: 32}
hyperparameters: {global_batch_size: 1, epochs: 2, max_batches: 3, filters: 1, n_residual_blocks: 1, pool_size: 2, precision: fp32}
searcher: {name: single, metric: loss_cycle, smaller_is_better: true}
