"""Starting a head from a closed-form fit instead of from noise.

A short run is too short for gradient descent to find two things that can be written down. One is the best linear
guess at the target's next hidden state. The other is an induction head, which copies from the context. Both are
ordinary weights, which training refines and every engine can run.

Every fit needs only the means and products of its rows. Each rank adds up those of its own examples, a few rows at a
time, and the fit is solved from their sum. So memory depends on the head's size and not on the number of tokens.
"""
