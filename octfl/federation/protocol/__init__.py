"""The messages between coordinator and sites, and their encoding."""
