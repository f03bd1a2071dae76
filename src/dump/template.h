/*
 * template.h
 *	  Copying a template's topics for CREATE DATABASE.
 */
#ifndef MQ_TEMPLATE_H
#define MQ_TEMPLATE_H

#include "nodes/parsenodes.h"

extern void mq_copy_template(const CreatedbStmt *statement, Oid database);

#endif
