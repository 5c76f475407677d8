"""Agent libraries run a tool through `llama_serve`, each with its own defaults."""

import asyncio

import agents
import openai
import pydantic_ai
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider
from weather import QUESTION

ASKED = QUESTION[0]["content"]


@pytest.fixture
def get_weather():
    def get_weather(city: str) -> str:
        """Tells the weather in a city."""
        cities.append(city)
        return "It is sunny."

    cities = []
    yield get_weather
    assert cities == ["Paris"]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_openai_agents(caller, get_weather, kind, streams):
    async def answer():
        model = kind("any", openai.AsyncOpenAI(base_url=caller.url + "/v1", api_key="none"))
        agent = agents.Agent("a", model=model, tools=[agents.function_tool(get_weather)])
        if not streams:
            return await agents.Runner.run(agent, ASKED)
        result = agents.Runner.run_streamed(agent, ASKED)
        assert [event async for event in result.stream_events()]
        return result

    assert "sunny" in asyncio.run(answer()).final_output


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("kind", [OpenAIResponsesModel, OpenAIChatModel, AnthropicModel])
def test_pydantic_ai(caller, get_weather, kind, streams):
    async def answer():
        provider = (
            AnthropicProvider(base_url=caller.url, api_key="none")
            if kind is AnthropicModel
            else OpenAIProvider(base_url=caller.url + "/v1", api_key="none")
        )
        agent = pydantic_ai.Agent(kind("any", provider=provider), tools=[get_weather])
        if not streams:
            return (await agent.run(ASKED)).output
        async with agent.run_stream(ASKED) as result:
            return await result.get_output()

    assert "sunny" in asyncio.run(answer())


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_langchain(caller, get_weather, api, streams):
    common = {"model": "any", "api_key": "none", "streaming": streams}
    model = (
        ChatAnthropic(base_url=caller.url, **common)
        if api == "messages"
        else ChatOpenAI(base_url=caller.url + "/v1", use_responses_api=api == "responses", **common)
    )
    runnable = tool(get_weather)
    model = model.bind_tools([runnable])
    asking = model.invoke(QUESTION)
    results = [runnable.invoke(call) for call in asking.tool_calls]
    assert "sunny" in model.invoke([*QUESTION, asking, *results]).text
