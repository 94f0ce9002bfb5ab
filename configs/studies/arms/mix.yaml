# How often should the head read the decoder? bpdec has 80%, and no-mix 100%.
mlm: {decoder.layers: 0, objective.hide: none}
mix-20: {decoder.layers: 2, decoder.mix: 0.2}
mix-50: {decoder.layers: 2, decoder.mix: 0.5}
bpdec: {decoder.layers: 2}
no-mix: {decoder.layers: 2, decoder.mix: 1}
