"""The two routes."""

from fastapi import APIRouter, Request

from ..context import ContextDep
from ..errors import documented
from .requests import Tab1Request, Tab2Request
from .tab1 import Tab1Response, analyze_model
from .tab2 import Tab2Response, analyze_layout

router = APIRouter(tags=["LLM Training Resource Analyzer"], responses=documented(413))


@router.post("/tab1/analyze", responses=documented(429), response_model_exclude_unset=True)
async def tab1(request: Tab1Request, context: ContextDep, client: Request) -> Tab1Response:
    """The five best schemes for each GPU type. Here GPUs are dp * tp * pp * ep, and GB and TB are binary."""
    return await analyze_model(request, context, client)


@router.post("/tab2/analyze")
async def tab2(request: Tab2Request, context: ContextDep) -> Tab2Response:
    """The traffic and time of one layout. Here GPUs are dp * tp * pp * ep, and GB and TB are binary."""
    return await context.compute(analyze_layout, request, context)
