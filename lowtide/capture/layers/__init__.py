"""Equal layers in Dynamo's graph, whose backward is traced once. docs/architecture.md explains the scheme."""
