# The details that the paper's summary leaves to us. Each arm after bpdec changes one of them.
mlm: {decoder.layers: 0, objective.hide: none}
bpdec: {decoder.layers: 2}
hide-mask: {decoder.layers: 2, objective.hide: mask}
unmask-both: {decoder.layers: 2, decoder.unmask: [1, 1]}
blend: {decoder.layers: 2, decoder.mix_by: blend}
no-handover: {decoder.layers: 2, objective.handover: 0}
