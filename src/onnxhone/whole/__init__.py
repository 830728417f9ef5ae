"""Whole models: a folder of graphs, configs and a tokenizer, made and judged as one."""
