"""From a method to its SDE on a `Minibatch`, by one of three routes.

linear         a recurrence with one gradient a step: the response of its ODE to noise
from_batches   any step without memory, from sampled batches
from_moments   RMSprop, Adam and their kin
batches        means and fluctuations over sampled batches, which those two share
modified_loss  the function whose gradient flow a method follows; reshuffled SGD
"""
