"""Defines the model-written word lists that both the built-in tasks and the studies use."""

NAMES = """Aaron Adam Alan Alex Alice Amy Andrew Anna Anne Ben Bob Brian Carl Charles Chris Claire Dan Daniel David
Diana Edward Emily Emma Eric Frank George Hannah Harry Helen Henry Jack James Jane Jason Jessica Jim Joe John Joseph
Julia Karen Kate Kevin Laura Linda Lisa Lucy Luke Maria Mark Martin Mary Matthew Michael Mike Nancy Paul Peter Rachel
Richard Robert Ruth Ryan Sam Sarah Scott Simon Steve Susan Thomas Tim Tom Victoria William"""
CAPITALS = dict(
    entry.split(":")
    for entry in """France:Paris Germany:Berlin Italy:Rome Spain:Madrid Japan:Tokyo China:Beijing Russia:Moscow
    England:London Egypt:Cairo Greece:Athens Ireland:Dublin Austria:Vienna Poland:Warsaw Portugal:Lisbon Norway:Oslo
    Sweden:Stockholm Denmark:Copenhagen Finland:Helsinki Hungary:Budapest Belgium:Brussels Iran:Tehran Iraq:Baghdad
    Syria:Damascus Lebanon:Beirut Thailand:Bangkok Cuba:Havana Peru:Lima Chile:Santiago Canada:Ottawa
    Australia:Canberra Turkey:Ankara Afghanistan:Kabul Pakistan:Islamabad Scotland:Edinburgh Wales:Cardiff
    Libya:Tripoli Taiwan:Taipei Kenya:Nairobi Nepal:Kathmandu Vietnam:Hanoi Serbia:Belgrade Romania:Bucharest
    Bulgaria:Sofia Venezuela:Caracas Ghana:Accra Senegal:Dakar Uganda:Kampala Qatar:Doha""".split()  # noqa: SIM905
)
