/*
 * locking_text.c
 *	  Finding in a statement's text the reading functions under FOR UPDATE.
 *
 * The parser passes over a function in FROM, and leaves no trace of a locking
 * clause that found nothing else.  The text cannot be parsed again, since
 * PL/pgSQL has it parsed in modes that no hook is told of.  So the server's
 * lexer splits it, and parentheses tell which SELECT a call belongs to.
 */
#include "postgres.h"

#include "common/keywords.h"
#include "parser/scanner.h"

#include "api/query/locking_text.h"

/* The grammar's header is not installed, but scanner.h promises this value. */
#define IDENT 258

/* What has been seen within one pair of parentheses. */
typedef struct Frame
{
	bool is_select;
	List *calls;
	struct Frame *outer;
} Frame;

typedef struct Lexer
{
	core_yyscan_t scanner;
	int token; /* 0 at the end */
	core_YYSTYPE value;
	YYLTYPE location;
} Lexer;

bool
mq_is_name_of_read(const char *function)
{
	return strcmp(function, "mq_messages") == 0 ||
		   strcmp(function, "mq_find_key") == 0;
}

static void
advance(Lexer *lexer)
{
	lexer->token = core_yylex(&lexer->value, &lexer->location, lexer->scanner);
}

static bool
skip_keyword(Lexer *lexer, const char *keyword)
{
	if (lexer->token !=
		ScanKeywordTokens[ScanKeywordLookup(keyword, &ScanKeywords)])
		return false;
	advance(lexer);
	return true;
}

/* After FOR.  With OF, the server itself refuses to lock a function. */
static bool
locks_everything(Lexer *lexer)
{
	skip_keyword(lexer, "no");
	skip_keyword(lexer, "key");
	return (skip_keyword(lexer, "update") || skip_keyword(lexer, "share")) &&
		   !skip_keyword(lexer, "of");
}

/* Calls stay within their SELECT, unless it is all that the outer frame holds. */
static Frame *
close_frame(Frame *frame)
{
	Frame *outer = frame->outer;

	if (frame->calls != NIL && !(frame->is_select && outer->is_select))
	{
		outer->calls = list_concat(outer->calls, frame->calls);
		outer->is_select |= frame->is_select;
	}
	pfree(frame);
	return outer;
}

/*
 * Where those calls begin in the source, as a FuncExpr has it.  The statement's
 * start and length are as in a Query.
 */
List *
mq_locked_calls(const char *source, int start, int length)
{
	int offset = Max(start, 0);
	core_yy_extra_type extra;
	Lexer lexer = {
		.scanner = scanner_init(length > 0 ?
									pnstrdup(source + offset, length) :
									source + offset,
								&extra, &ScanKeywords, ScanKeywordTokens)};
	Frame *frame = palloc0(sizeof(Frame));
	List *locked = NIL;
	int name_start = 0; /* with its schema */
	int previous = 0;

	advance(&lexer);
	while (lexer.token != 0)
	{
		int token = lexer.token;

		if (token != '.' && previous != '.')
			name_start = offset + lexer.location;
		previous = token;

		if (skip_keyword(&lexer, "select"))
			*frame = (Frame){true, NIL, frame->outer};
		else if (skip_keyword(&lexer, "for"))
		{
			if (locks_everything(&lexer))
				locked = list_concat(locked, frame->calls);
		}
		else
		{
			bool is_read = token == IDENT &&
						   mq_is_name_of_read(lexer.value.str);

			advance(&lexer);
			if (is_read && lexer.token == '(')
				frame->calls = lappend_int(frame->calls, name_start);
			else if (token == '(')
			{
				Frame *inner = palloc(sizeof(Frame));

				*inner = (Frame){false, NIL, frame};
				frame = inner;
			}
			else if (token == ')' && frame->outer)
				frame = close_frame(frame);
		}
	}
	scanner_finish(lexer.scanner);
	return locked;
}
