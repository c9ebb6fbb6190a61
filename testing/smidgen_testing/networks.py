"""Networks of the kinds that people bring, written the ordinary way."""

import torch
import torch.nn.functional as F
from torch import nn

from smidgen_testing.models import Model
from smidgen_testing.operators import case


def conv_block(inputs, outputs, kernel=3, stride=1, groups=1, activation=nn.ReLU):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


def sensor_cnn():
    return nn.Sequential(
        *(nn.Conv1d(3, 16, 5, padding=2), nn.BatchNorm1d(16), nn.ReLU(), nn.MaxPool1d(2)),
        *(nn.Conv1d(16, 24, 3), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(24, 6)),
    )


def temporal_network():
    def forward(m, x):
        x = m.stem(x)
        for first, second in m.blocks:
            causal = (2 * first.dilation[0], 0)
            x = F.relu(x + second(F.pad(F.relu(first(F.pad(x, causal))), causal)))
        return m.head(x[:, :, -1])

    blocks = nn.ModuleList(
        nn.ModuleList(nn.Conv1d(12, 12, 3, dilation=dilation) for _ in range(2))
        for dilation in (1, 2, 4)
    )
    return Model(forward, stem=nn.Conv1d(3, 12, 1), blocks=blocks, head=nn.Linear(12, 5))


def keyword_spotter(kind):
    return Model(
        lambda m, x: m.head(m.rnn(x)[0][:, -1]),
        rnn=kind(10, 24, 2, batch_first=True),
        head=nn.Linear(24, 12),
    )


def unet():
    def forward(m, x):
        top = m.down(x)
        middle = m.deeper(F.max_pool2d(top, 2))
        bottom = F.interpolate(m.bottom(F.max_pool2d(middle, 2)), scale_factor=2, mode="bilinear")
        middle = m.merge(torch.cat([bottom, middle], 1))
        return m.head(m.last(torch.cat([m.up(middle), top], 1)))

    return Model(
        forward,
        down=conv_block(1, 8),
        deeper=conv_block(8, 16),
        bottom=conv_block(16, 16),
        merge=conv_block(32, 16),
        up=nn.ConvTranspose2d(16, 8, 2, 2),
        last=conv_block(16, 8),
        head=nn.Conv2d(8, 2, 1),
    )


def mobilenet_v3_block():
    def forward(m, x):
        wide = m.depthwise(m.expand(x))
        return x + m.project(wide * m.excite(wide.mean((2, 3), keepdim=True)))

    return Model(
        forward,
        expand=conv_block(8, 32, 1, activation=nn.Hardswish),
        depthwise=conv_block(32, 32, 5, groups=32, activation=nn.Hardswish),
        excite=nn.Sequential(nn.Conv2d(32, 8, 1), nn.ReLU(), nn.Conv2d(8, 32, 1), nn.Hardsigmoid()),
        project=conv_block(32, 8, 1, activation=nn.Identity),
    )


def detection_neck():
    def forward(m, fine, coarse):
        pooled = F.max_pool2d(coarse, 5, 1, 2)
        coarse = m.pyramid(torch.cat([coarse, pooled, F.max_pool2d(pooled, 5, 1, 2)], 1))
        kept, worked = m.split(torch.cat([F.interpolate(coarse, scale_factor=2), fine], 1)).chunk(
            2, 1
        )
        fine = torch.cat([kept, worked + m.bottleneck(worked)], 1)
        coarse = m.merge(torch.cat([m.down(fine), coarse], 1))
        raw = torch.cat([m.head(fine).flatten(2), m.head(coarse).flatten(2)], 2)
        return {"boxes": raw[:, :4], "scores": raw[:, 4:].sigmoid(), "features": fine}

    def block(*sizes):
        return conv_block(*sizes, activation=nn.SiLU)

    return Model(
        forward,
        pyramid=block(48, 16, 1),
        split=block(24, 16, 1),
        bottleneck=block(8, 8),
        down=block(16, 16, 3, 2),
        merge=block(32, 16, 1),
        head=nn.Conv2d(16, 7, 1),
    )


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    return Model(
        lambda m, tokens: m.encoder(m.embedding(tokens) + m.positions),
        embedding=nn.Embedding(50, 16),
        positions=nn.Parameter(torch.randn(1, 10, 16) * 0.2),
        encoder=nn.TransformerEncoder(layer, 2, enable_nested_tensor=False),
    )


NETWORKS = {
    "1-D CNN": case(sensor_cnn, (1, 3, 64), snr_db=25),
    "temporal convolution network": case(temporal_network, (1, 3, 40), snr_db=25),
    "GRU keyword spotter": case(lambda: keyword_spotter(nn.GRU), (1, 12, 10), snr_db=25),
    "LSTM keyword spotter": case(lambda: keyword_spotter(nn.LSTM), (1, 12, 10), snr_db=25),
    "U-Net": case(unet, (1, 1, 16, 16), snr_db=25),
    "MobileNetV3 block": case(mobilenet_v3_block, (1, 8, 10, 10), snr_db=25),
    "detection neck": case(detection_neck, (1, 8, 8, 8), (1, 16, 4, 4), snr_db=25),
    "transformer encoder": case(transformer, lambda: torch.randint(50, (1, 10)), snr_db=25),
}
