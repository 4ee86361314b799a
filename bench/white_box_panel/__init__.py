"""Models whose robust accuracy is known independently of Sparring's white-box evaluation.

Each reference counts the images for which no adversarial example was confirmed on the deployed
model. It is exact for a linear model under linf, and otherwise an upper bound on the truth.

The held-out split measures generalization: do not read or run it while tuning the evaluation.
"""
