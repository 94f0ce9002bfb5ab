# Would any decoder do? The same one with nothing hidden, and DeBERTa's.
mlm: {decoder.layers: 0, objective.hide: none}
nothing-hidden: {decoder.layers: 2, objective.hide: none}
deberta-style: {decoder.kind: emd, decoder.layers: 2, objective.hide: none}
bpdec: {decoder.layers: 2}
