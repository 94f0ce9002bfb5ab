# From plain MLM to BPDec, one part at a time. The first arm is the baseline.
mlm: {decoder.layers: 0, objective.hide: none}
hidden-keys: {decoder.layers: 0}
never-unmasked: {decoder.layers: 2, decoder.unmask: [0, 0]}
no-mix: {decoder.layers: 2, decoder.mix: 1}
bpdec: {decoder.layers: 2}
