"""Equal layers in Dynamo's graph, whose backward is traced once. docs/layers.md explains the scheme."""
