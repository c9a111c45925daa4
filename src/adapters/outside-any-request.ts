import { AsyncLocalStorage } from 'node:async_hooks';
import { context, createContextKey } from '@opentelemetry/api';

/** OpenTelemetry's SDK records no span that starts while this is set. */
const SUPPRESS_TRACING = createContextKey('OpenTelemetry SDK Context Key SUPPRESS_TRACING');

const inFirstContext = AsyncLocalStorage.snapshot();

export function hiddenFromOpenTelemetry<Result>(work: () => Result): Result {
  return context.with(context.active().setValue(SUPPRESS_TRACING, true), work);
}

/**
 * Runs a function outside whatever request is being served. A client's handshake on a connection of keyshard's own
 * would otherwise become part of the trace of the request that happened to open it.
 */
export function outsideAnyRequest<Result>(work: () => Result): Result {
  return inFirstContext(() => hiddenFromOpenTelemetry(work));
}
