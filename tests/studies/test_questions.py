"""Answer matching, key spans, and the parsing of question and relation files."""

import pytest

from circuits.studies import Question
from circuits.studies.questions import find_key_span, read_questions
from circuits.studies.relations import tokenize_relations


@pytest.mark.parametrize(
    ("answers", "text", "expected"),
    [
        (["São Paulo"], " in sao paulo, Brazil", True),
        (["Oman"], " Romania", False),
        (["A"], " a word", False),
        (["Washington D.C."], " Washington, D.C", True),
        (["x", 1972], " December 1972", True),
        (["5"], " -5 or 2.5", False),
        (["1,000"], " 1000 men", True),
        (["1918"], " 1914-1918", True),
        ([1990.0], " in 1990.", True),
        (["No"], " no", True),
        (["---"], " it is ---", True),
        ({"Value": "Jane Austen", "Aliases": ["Austen"], "Type": "it"}, " austen", True),
        (["東京"], "首都は東京です", True),
    ],
)
def test_answer_matching_uses_normalized_word_boundaries(answers, text, expected):
    assert Question("What is it", answers).is_answered_by(text) is expected


@pytest.mark.parametrize(
    ("question", "expected"),
    [("What star sign is Jamie Lee Curtis?", "Jamie Lee Curtis"), ("who sang purple rain first", "sang purple rain")],
)
def test_default_key_is_longest_phrase_without_stop_words(question, expected):
    assert question[slice(*find_key_span(question))] == expected


def test_key_absent_from_question_is_rejected_with_line_number(tmp_path):
    content = 'Question,Answer,Key\nis Rome in rome,"[""a"", ""b""]",rome\nWho is he?,Bob,Alice\n'
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(ValueError, match="line 3 of a.csv: the key 'Alice' does not occur in the question"):
        read_questions(tmp_path / "a.csv", chat=False)


def test_key_span_prefers_exact_case_and_includes_prefix_offset():
    (question,) = read_questions([{"question": "is Rome in rome", "answer": '["a", "b"]', "key": "rome"}], chat=False)
    assert (question.prompt, question.span, question.answers) == ("Q: is Rome in rome?\nA:", (14, 18), ("a", "b"))


def test_public_question_datasets_parse_without_conversion(public_data):
    natural, trivia, facts = (
        read_questions(public_data / name, chat=False)
        for name in ("nq_open_dev.jsonl", "triviaqa_evouna.json", "relations")
    )
    assert (len(natural), len(trivia), len(facts)) == (3610, 2000 - 62, 3158)
    assert (len(natural[0].answers), len(trivia[1].answers)) == (2, 3)
    assert len({question.relation for question in facts}) == 11
    assert all(question.prompt[slice(*question.span)] == question.key for question in natural + trivia + facts)
    assert not any(question.is_answered_by("Europe UN") for question in trivia if "Vienna" in question.answers)


def test_public_relation_files_tokenize_with_warning_for_small_relations(public_data, gpt2):
    with pytest.warns(UserWarning, match="have too few"):
        relations, _ = tokenize_relations(gpt2, public_data / "relations")
    assert len(relations["adjective antonym"]) > 50
