# Which decoder layers should see the masked positions? bpdec shows half of them, then all.
mlm: {decoder.layers: 0, objective.hide: none}
never-unmasked: {decoder.layers: 2, decoder.unmask: [0, 0]}
unmask-first: {decoder.layers: 2, decoder.unmask: [1, 0]}
unmask-last: {decoder.layers: 2, decoder.unmask: [0, 1]}
unmask-both: {decoder.layers: 2, decoder.unmask: [1, 1]}
bpdec: {decoder.layers: 2}
