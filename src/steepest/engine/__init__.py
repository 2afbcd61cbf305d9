"""One step over many tensors: composes the pipeline, sorts the tensors, takes the norm and runs a back end."""
