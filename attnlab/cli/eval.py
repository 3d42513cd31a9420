"""attnlab eval"""
