"""The back ends. Each runs a traced graph, and knows no algorithm, option or storage format."""
