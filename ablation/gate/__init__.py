"""The equivalence gate: does an implementation still compute the same algorithm?"""
