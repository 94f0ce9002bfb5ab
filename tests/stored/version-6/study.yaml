base: mine.yaml
arms: {bpdec: }
seeds: [1]
equal: tokens
tasks: {classify: {train.steps: 2}}
probe: {rows: 8, valid_rows: 8, epochs: 1}
