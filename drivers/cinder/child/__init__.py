"""The process that runs one of Cinder's drivers, under the interpreter that has Cinder.

It is loaded by its path and under another name, since one of Cinder's dependencies is also called `capacity`.
So its modules import each other relatively, and nothing else of ours.
"""
