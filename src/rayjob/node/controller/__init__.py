"""The controller: a Ray job on the head that starts other jobs when their conditions hold."""
