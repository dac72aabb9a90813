"""`ballast check`: does a program keep its bits?"""
