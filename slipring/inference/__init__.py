"""The workers that run published weights, the server and the evaluator, and the server's client."""
