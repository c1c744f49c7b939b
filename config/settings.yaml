# The metric's numerical defaults. The package does not read this file: it is the record that
# tests/test_contract.py holds the live signatures to.
metric:
  epsilon: 1.0e-9
  method: brentq
  guess: 0.5
  bounds: [0.5, 0.999999999999]
  chance_tolerance_nats: 0.5
  tolerance: 1.0e-9  # lbfgsb only
