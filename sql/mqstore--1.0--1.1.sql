\echo Use "ALTER EXTENSION mqstore UPDATE TO '1.1'" to load this file. \quit

-- A new installation runs the 1.0 script and then this one.  Users' views and
-- grants depend on the objects of 1.0, so none of those is dropped: a view is
-- replaced, with new columns at its end, and a new function has a new name.
