"""Runs what users of Orbit and Model Garden already have.

`garden.GardenTask` is a Task that wraps a registered Model Garden experiment, and `garden_config`
builds that experiment's config. `orbit_controller.OrbitController` replaces `orbit.Controller` in
an existing script, and adds hooks and a clean stop on signals. The two are independent.
"""
