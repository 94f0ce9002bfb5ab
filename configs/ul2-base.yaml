# A mixture of denoisers in the manner of UL2, with equal shares. The tokenizer needs --sentinels 100.
extends: encoder-decoder-base
objective:
  mixture:
    r3: {mean_span: 3, mode_token: <extra_id_99>}
    r8: {mean_span: 8, mode_token: <extra_id_99>}
    x3: {mean_span: 3, rate: 0.5, mode_token: <extra_id_98>}
    x8: {mean_span: 8, rate: 0.5, mode_token: <extra_id_98>}
    x64: {mean_span: 64, mode_token: <extra_id_98>}
    x64_half: {mean_span: 64, rate: 0.5, mode_token: <extra_id_98>}
    s: {kind: prefix, suffix: 0.5, mode_token: <extra_id_97>}
