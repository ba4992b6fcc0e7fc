"""Trains a model that a script has made in the scope of a distribution strategy.

`session` readies the model and the replicas for the length of one call, and `step` cuts each batch
among the replicas as Keras does. With several workers every one runs the script. The chief makes
the call, with a trainer from `chief`, and each of the others is a `follower` that mirrors it.
"""
