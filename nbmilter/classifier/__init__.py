"""Naive Bayes over binary features: tokens, fitting, calibration and scoring. No I/O."""
