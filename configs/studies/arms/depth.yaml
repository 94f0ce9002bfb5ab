# How deep should the decoder be?
mlm: {decoder.layers: 0, objective.hide: none}
depth-1: {decoder.layers: 1}
bpdec: {decoder.layers: 2}
depth-4: {decoder.layers: 4}
